defaults:
  - config
  - _self_

methods: [cascade, ova_cascade, softmax, flat_ova, plug_in, top_down]
seeds: 3
