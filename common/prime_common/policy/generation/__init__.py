"""The torch engine's stream: rows that join, sample and leave."""
