def vowels(completions):
    return [sum(word in "aeiou" for word in text.split()) for text in completions]
