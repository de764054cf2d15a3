"""What every controller runs on: its context, queues, events and the shared model."""
