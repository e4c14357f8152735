"""The PyTorch back end: plain modules, pretrained Hugging Face models, and Keras models."""
