# Three architectures read strips of digits from patches, with nothing to download.
question: With equal parameters, which architecture learns best to read digits from an image?
metric: exact_match
base:
  data: digit-strips
cross:
  arch: [decoder-only, prefix, enc-dec]
match: {by: parameters, solve: width}
tune: {lr: [0.005, 0.01, 0.02], widen: 1}
seeds: 3
