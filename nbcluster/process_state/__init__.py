"""What a process has besides variables, such as seeds and options: reading it, and setting it elsewhere."""
