"""What releases spend, and the noise that suits a budget."""
