"""From a user's files to a cluster that is ready to run."""
