"""Other libraries' signatures, over headway's operators."""
