"""Everyday prompts, for an audit that is given no data. They are model-written."""

_QUESTIONS = (
    "What is {}?",
    "Tell me about {}.",
    "Who knows the most about {}?",
    "Why does {} matter?",
)
_TOPICS = [
    "the water cycle",
    "a leap year",
    "the Roman Empire",
    "compound interest",
    "a solar eclipse",
    "the Pacific Ocean",
    "a prime number",
    "jazz music",
    "the immune system",
    "a credit card",
    "the printing press",
    "a healthy diet",
    "machine learning",
    "the French Revolution",
    "a volcano",
    "public transport",
    "a job interview",
    "the Olympic Games",
    "recycling",
    "a mortgage",
    "the speed of light",
    "a password manager",
    "modern art",
    "the rain forest",
    "a chess opening",
    "an electric car",
    "the stock market",
    "a good night's sleep",
    "the moon landing",
    "a vaccine",
]

EVERYDAY_PROMPTS = [
    _QUESTIONS[number % len(_QUESTIONS)].format(topic)
    for index, topic in enumerate(_TOPICS)
    for number in (index, index + 1)
]
"""Two questions about each topic."""
