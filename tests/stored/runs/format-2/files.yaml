params: {samples: 16}
defaults: {cpu: none, ram: none}
nodes:
  cache:
    command: echo cache >> trace; echo {{ chunk.item }} > {{ chunk.out }}/sim
    chunks: {frames: 1-2}
    temporary: true
  render:
    command: echo render >> trace; echo {{ params.samples }} $(cat {{ nodes.cache.out }}/{{ chunk.item }}-*/sim) > {{ chunk.out }}/frame
    needs_each: cache
    publish: {"made/frames/{{ chunk.item }}.txt": frame}
  movie:
    command: echo movie >> trace; test -e made/movie.txt || cat {{ nodes.render.out }}/*/frame > made/movie.txt
    outputs: made/movie.txt
