GraphRunner = None
