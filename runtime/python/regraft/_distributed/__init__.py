"""The ranks: their groups, the parts that they hold, and checks that they agree."""
