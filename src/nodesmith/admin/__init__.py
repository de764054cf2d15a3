"""What an administrator does to a cluster from outside the controller: pause, resume and hand back."""
