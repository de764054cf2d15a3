"""What AWS says about instances that it will take away or has found unhealthy."""
