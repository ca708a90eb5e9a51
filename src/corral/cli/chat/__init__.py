"""The conversation of `corral run`.

conversation.py holds its state and asks for replies, and display.py prints them. In a terminal, prompt.py reads the
user's input, commands.py runs the slash commands, and saved.py keeps chats in files.
"""
