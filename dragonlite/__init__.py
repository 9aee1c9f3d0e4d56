"""DragonLite: a define-then-run deep-learning runtime that speaks Caffe."""
