version: 1
name: stored
params: {greeting: "it's 1.10"}
defaults: {cpu: none, ram: none, env: {TRACE: trace}}
finally: echo $SUBMIT_STATE > ended
nodes:
  list:
    command: echo list >> $TRACE; cp shots.txt {{ out }}/shots
    inputs: [shots.txt]
    outputs: ["{{ out }}/shots"]
  shot:
    command: echo shot >> $TRACE; echo "{{ params.greeting }}" {{ chunk.item }} | tee {{ chunk.out }}/text
    chunks: {from: "{{ nodes.list.out }}/shots"}
  frame:
    command: echo frame >> $TRACE; test {{ chunk.item }} != 0002 -o -e mended
    chunks: {frames: 0001-0002}
    needs_each: [shot]
    retries: 1
  range:
    command: [echo, "{{ chunk.start }}", "{{ chunk.stop }}"]
    chunks: {size: 5, block: 3}
    setup: [umask 022]
    wrapper: [env]
    resources: {memory: 200M, time: 5m}
  team:
    roles: {worker: {command: printenv SUBMIT_RANK, count: 2}}
    needs: [frame]
