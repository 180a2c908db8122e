"""`Run`, and what it keeps around a loop: the folder, logs, stops and failures."""
