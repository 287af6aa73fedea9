"""Makes chat prompts from forms and topics. No held-out topic or form is trained on."""

import itertools
import random

_TRAINING_FORMS = """\
Explain {} in simple terms.
What should a beginner know about {}?
Write a short story that involves {}.
Give me five tips about {}.
Why do people care about {}?
Describe the history of {}.
What are the advantages and disadvantages of {}?
Write an email to a friend about {}.
How would you teach a child about {}?
What are some common mistakes with {}?
Tell me about {}.
Write a blog post about {}.
How can I learn more about {}?
What is the future of {}?
Make a step-by-step plan for a project on {}.
I have a question about {}. Where do I start?
How does {} affect everyday life?
Summarize the main ideas of {}."""

_TRAINING_TOPICS = """\
gardening, black holes, the Roman Empire, baking bread, machine learning, jazz, running a marathon,
saving money, climate change, chess, photography, the human heart, electric cars, poetry, camping,
job interviews, ancient Egypt, sorting algorithms, meditation, the stock market, dogs, coffee,
learning Spanish, the internet, rainforests, public speaking, sleep, basketball, vaccines, painting,
renewable energy, travelling in Japan, friendship, databases, the French Revolution, nutrition,
whales, starting a business, algebra, film making, recycling, democracy, the Moon, time management,
Python programming, parenting, architecture, earthquakes, social media, the piano, genetics, yoga,
online privacy, farming, Shakespeare, trains, remote work, philosophy, the weather, video games,
first aid, chemistry, museums, marketing, mountains, taxes, mental health, robots, cooking pasta,
world trade, bicycles, statistics, dinosaurs, buying a house, journalism, fashion, electricity,
volunteering, web design, the Industrial Revolution, birds, leadership, swimming, human rights"""

_HELD_OUT_FORMS = """\
Can you give me an overview of {}?
Write a few paragraphs on {}.
What makes {} interesting?
My class is studying {}. What are the key points?"""

_HELD_OUT_TOPICS = """\
beekeeping, volcanoes, the Vikings, pottery, sailing, cryptography, coral reefs, opera, insurance,
the printing press, tea, glaciers, origami, air travel, memory, libraries"""


def _prompts(forms: str, topics: str) -> list[str]:
    pairs = itertools.product(forms.splitlines(), " ".join(topics.split()).split(", "))
    prompts = [form.format(topic) for form, topic in pairs]
    random.Random(0).shuffle(prompts)
    return prompts


TRAINING = _prompts(_TRAINING_FORMS, _TRAINING_TOPICS)
HELD_OUT = _prompts(_HELD_OUT_FORMS, _HELD_OUT_TOPICS)
