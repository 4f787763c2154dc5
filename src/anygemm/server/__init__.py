"""OpenAI's HTTP interface over one `Model`, for `anygemm serve`."""
