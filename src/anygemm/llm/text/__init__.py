"""Between text and token ids: tokenisers, chat templates, tool calls and grammars."""
