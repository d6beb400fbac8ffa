nodes:
  render:
    chunks: {table: shots.csv, frames: "{{ item.first }}-{{ item.last }}"}
    batch: 4
    order: preview
    inputs: ["{{ item.scene }}"]
    outputs: ["frames/{{ item.shot }}/{{ item.frame }}.png"]
    command: >
      blender -b {{ item.scene }} -t {{ slots }} -o frames/{{ item.shot }}/####
      -s {{ batch.first }} -e {{ batch.last }} -j {{ batch.step }} -a
  movie:
    chunks: {group: render, by: shot}
    command: >
      ffmpeg -framerate 24 -start_number {{ item.first }} -i frames/{{ item.shot }}/%04d.png
      -frames:v $(({{ item.last }} - {{ item.first }} + 1)) -pix_fmt yuv420p {{ chunk.out }}/movie.mp4
    publish: {"movies/{{ item.shot }}.mp4": movie.mp4}
