"""What puts a trained model in front of people."""
