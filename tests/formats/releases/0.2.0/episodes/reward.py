def ones(completions):
    return [str(one).count("1") / 4 for one in completions]
