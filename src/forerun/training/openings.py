"""First words for the user's turn, which the model completes.

Left to itself, a chat model asks for little but advice and lists, and a head trained on that is
poor at everything else. `{word}` and `{Name}` are drawn from the vocabulary.
"""

QUESTIONS = (
    # Facts
    "Who",
    "Who was {Name}",
    "When did",
    "When was the",
    "Where is {Name}",
    "Which",
    "How many",
    "Why",
    "What does {word}",
    "What is the history of {Name}",
    "Tell me about {Name}",
    "what is the",
    "who",
    "Is it true that {word}",
    # Explanations and advice
    "Explain how {word}",
    "Describe the {word}",
    "Compare {word}",
    "Discuss the role of {word}",
    "My {word}",
    "How do I",
    # Writing
    "Write a story about {word}",
    "Write a poem about {word}",
    "Write an essay on {Name}",
    "Write an email to",
    "Write a blog post about {Name}",
    "Imagine that you are",
    'Rewrite this: "{Name}',
    # Problems
    "Word problem: {Name} has",
    "Here is a maths question. A",
    "Solve step by step: There are",
    "{Name} buys",
    "If",
    "Calculate",
    "Here is a riddle:",
    # Code
    "Write a Python function that",
    "In JavaScript,",
    "Fix this code:\n```",
    # Languages
    "Translate to French: {Name}",
    "Translate to English: El",
    "Translate to English: Die",
    "Translate from French: Le",
)

# Of texts that a user pastes.
TEXTS = (
    "News: {Name}",
    "From today's paper. Police in {Name}",
    "Sport: {Name}",
    "Officials said on Monday that {word}",
    "Business news: {Name}",
    "From an encyclopedia: {Name}",
    "From an encyclopedia: The {word}",
    "From a biography: Born in {Name}",
    "From a history book: In 1",
    "From a film and music guide: {Name}",
    "From a research paper: The {word}",
    "From a novel: {Name}",
    "Dear {Name}",
    "A customer writes: The {word}",
    "```python\ndef {word}",
)

# What is asked of a text.
TASKS = (
    "Summarize this.",
    "Give a short summary.",
    "What are the main points?",
    "Rewrite this more simply.",
    "Correct any mistakes in this.",
    "What do you make of this?",
)

# Of a question that follows a text.
FOLLOW_UPS = ("Question:", "Who", "When", "What", "where", "how", "According to the text,")
