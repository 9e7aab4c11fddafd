"""What every other part uses: one mechanism for each matter that cuts across the library."""
