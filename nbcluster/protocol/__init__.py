"""What every process agrees on: messages, amounts, requests and the views of a cluster."""
