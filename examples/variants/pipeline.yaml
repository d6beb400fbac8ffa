nodes:
  index:
    inputs: [genome.fa]
    command: cp genome.fa {{ out }} && cd {{ out }} && bwa index genome.fa && samtools faidx genome.fa
  map:
    chunks: {table: samples.csv}
    inputs: ["{{ item.r1 }}", "{{ item.r2 }}"]
    command: >
      bwa mem -R '@RG\tID:{{ item.sample }}\tSM:{{ item.sample }}' {{ nodes.index.out }}/genome.fa
      {{ item.r1 }} {{ item.r2 }} | samtools sort --write-index -o {{ chunk.out }}/reads.bam
    temporary: true
  call:
    chunks: {each: map, matrix: {chrom: [chr1, chr2, chr10]}}
    command: >
      bcftools mpileup -f {{ nodes.index.out }}/genome.fa -r {{ item.chrom }} {{ nodes.map.chunk.out }}/reads.bam
      | bcftools call -mv -o {{ chunk.out }}/calls.vcf
  join:
    chunks: {group: call, by: sample}
    command: bcftools concat {{ nodes.call.outs }}/calls.vcf -o {{ chunk.out }}/all.vcf
    publish: {"results/{{ item.sample }}.vcf": all.vcf}
