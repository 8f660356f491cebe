"""The only code that knows fairseq's commands and trainer."""
