"""Edit tasks: most of a reply repeats its prompt, which is where n-gram lookup shines."""

_TEXTS = [
    "The harbour town wakes early. Fishing boats leave before sunrise, and the bakery on the "
    "corner opens at six. By nine o'clock the market is full of people who buy fish, bread and "
    "fresh vegetables. In the afternoon the children swim near the old stone pier, while their "
    "grandparents play cards under the trees. When evening comes, the boats return and the whole "
    "town smells of grilled fish.",
    "Our library will close for repairs from Monday to Thursday next week. Books that are due on "
    "those days can be left in the box beside the main door. The reading group will meet in the "
    "school hall instead, at the usual time. We will open again on Friday at ten, with a new roof, "
    "brighter lamps and twenty more seats in the study room.",
    "To repot a plant, first water it well and wait for an hour. Choose a pot that is slightly "
    "wider than the old one, and cover its hole with a flat stone. Lift the plant by the base of "
    "its stem, loosen the roots with your fingers, and set it on a layer of fresh soil. Fill the "
    "gaps, press gently, and keep it out of direct sun for a week.",
    "The night train left the station twelve minutes late. Most passengers were asleep before it "
    "reached the mountains, so few of them saw the snow that had begun to fall. At the border a "
    "guard walked through the carriages with a torch and a list of names. By morning the train had "
    "made up the lost time, and it arrived just as the cafes were opening.",
]
_CODE = [
    """\
def average_price(items):
    total = 0
    count = 0
    for item in items:
        if item["price"] is not None:
            total += item["price"] * item["quantity"]
            count += item["quantity"]
    if count == 0:
        return None
    return total / count
""",
    """\
def longest_run(values):
    best = 0
    current = 0
    previous = None
    for value in values:
        current = current + 1 if value == previous else 1
        previous = value
        best = max(best, current)
    return best
""",
    """\
def read_settings(path):
    settings = {}
    with open(path) as file:
        for line in file:
            line = line.strip()
            if line and not line.startswith("#"):
                key, value = line.split("=", 1)
                settings[key.strip()] = value.strip()
    return settings
""",
    """\
def merge_ranges(ranges):
    merged = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
""",
]
_TEXT_FORMS = ["Fix the punctuation of this text.", "Rewrite this text as a numbered list."]
_CODE_FORMS = ["Rename this function to `compute`.", "Add comments to this function."]

EDITS = [f"{form}\n\n{text}" for text in _TEXTS for form in _TEXT_FORMS]
EDITS += [f"{form}\n\n```python\n{code}```" for code in _CODE for form in _CODE_FORMS]
