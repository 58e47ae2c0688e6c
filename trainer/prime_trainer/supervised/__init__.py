"""Next-token training: fine-tuning on chats, and pre-training on text."""
