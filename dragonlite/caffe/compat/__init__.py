"""What unchanged Caffe scripts expect around them: `import caffe`, glog and Python 2 hints."""
