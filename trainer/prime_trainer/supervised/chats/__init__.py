"""The data of `sft`."""
