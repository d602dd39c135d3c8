"""The colours. Hues follow Okabe and Ito's for colour blindness, adjusted to a dark page."""

Colour = tuple[int, int, int]


def mix(base: Colour, colour: Colour, share: float) -> Colour:
    """`colour` at opacity `share` over `base`."""
    red, green, blue = (round(low + share * (high - low)) for low, high in zip(base, colour, strict=True))
    return red, green, blue


PAGE = (15, 19, 27)
FLOOR = (25, 31, 43)
INK = (240, 243, 248)
GRID = mix(FLOOR, INK, 0.04)
RULE = mix(FLOOR, INK, 0.2)
MUTED = (152, 163, 181)
PALE = (212, 216, 222)

GREEN = (20, 190, 143)
VERMILION = (240, 104, 44)
SKY = (70, 170, 245)
YELLOW = (240, 228, 66)
PINK = (208, 104, 150)
ORANGE = (230, 159, 0)
HUES = (GREEN, VERMILION, SKY, YELLOW, PINK, ORANGE, MUTED, PALE)

TINT = 0.2  # the opacity of a filled area
MODES = (PALE, YELLOW, SKY, PINK)  # a mid grey would pass for PINK without green cones
VERDICTS = {None: SKY, True: GREEN, False: VERMILION}
ROLES = {"target": GREEN, "hazard": VERMILION, "slippery": SKY, "heavy": ORANGE, "zone": ORANGE}
SAFE_PLAN = mix(FLOOR, GREEN, 0.5)
UNSAFE_PLAN = mix(FLOOR, VERMILION, 0.7)
CHOSEN_PLAN = GREEN
EXPERTS = (SKY, ORANGE, PINK, GREEN, YELLOW)
