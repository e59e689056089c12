"""What runs inside a simulated process. Any release may change it."""
