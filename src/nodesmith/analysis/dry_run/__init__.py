"""`run --dry-run`: the controller's plans, logged and priced, and never carried out."""
