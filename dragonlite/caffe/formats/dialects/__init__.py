"""What is known of Caffe's forks without loading them, and the choice of one for each layer."""
