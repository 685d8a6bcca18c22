"""What the scheduler knows: its records, their states, and the resources that they hold."""
