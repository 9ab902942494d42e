"""A project's own module, which never imports torch."""

import csv
import os

print("records imported")


class Records:
    def __init__(self, folder):
        if not os.path.exists(folder):
            os.makedirs(folder)
        self.path, self.saved = os.path.join(folder, "metrics.csv"), 0

    def save(self, tag, value):
        self.saved += 1
        with open(self.path, "a", newline="") as file:
            csv.writer(file).writerow([tag, f"{value:.5f}"])
