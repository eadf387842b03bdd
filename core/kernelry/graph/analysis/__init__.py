"""What several passes need to know about nodes. Nothing here changes a graph."""
