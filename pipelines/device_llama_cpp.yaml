# The Hexagon ops of a llama.cpp run. llama.cpp and the model must be on the device already.
default: false   # needs an attached SM8750
command:
  run: ./bin/llama-completion -m ../gguf/model.gguf --device HTP0 -ngl 99 -n 64 -no-cnv -v -p "Why is the sky blue?"
  folder: /data/local/tmp/llama.cpp
  env:
    LD_LIBRARY_PATH: ./lib
    ADSP_LIBRARY_PATH: ./lib
targets: [SM8750]
