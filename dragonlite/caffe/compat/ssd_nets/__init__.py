"""What `caffe.model_libs` holds. Layers have the names that SSD's published weights need."""
