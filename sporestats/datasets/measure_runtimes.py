"""Time a text indexing and search job: ``python measure_runtimes.py runtimes.csv``.

The documents are passages of the Python standard library's own source files. Every input
is timed once in each of several shuffled passes, and its least CPU time is recorded.
"""

import csv
import gc
import heapq
import math
import random
import re
import statistics
import sys
import sysconfig
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# Limit on the inputs: a tenth of them is enough to train on, and the file stays small.
INPUT_COUNT = 1200
# Limit on the timings of an input, whose minimum removes most scheduling noise.
PASS_COUNT = 5
WORD = re.compile(r"[A-Za-z]{2,}")
SUFFIX = re.compile(r"(?:ing|ed|es|s|er|ly)$")

Index = dict[str, dict[int, int]]


@dataclass(frozen=True)
class Job:
    documents: list[str]
    queries: list[list[str]]
    prefixes: list[str]
    stem: bool
    lowercase: bool
    top_k: int
    compression_level: int


def tokenize(text: str, job: Job) -> list[str]:
    words = WORD.findall(text.lower() if job.lowercase else text)
    return [SUFFIX.sub("", word) for word in words] if job.stem else words


def build_index(job: Job) -> Index:
    index: Index = {}
    for document_id, document in enumerate(job.documents):
        for word in tokenize(document, job):
            postings = index.setdefault(word, {})
            postings[document_id] = postings.get(document_id, 0) + 1
    return index


def rank_documents(query: list[str], index: Index, job: Job) -> list[tuple[float, int]]:
    """Return the best documents by tf-idf."""
    matches = [index[word] for word in tokenize(" ".join(query), job) if word in index]
    idf = [math.log(1 + len(job.documents) / len(postings)) for postings in matches]
    scores = []
    for document_id in range(len(job.documents)):
        score = 0.0
        for postings, weight in zip(matches, idf, strict=True):
            score += weight * postings.get(document_id, 0)
        scores.append((score, document_id))
    return heapq.nlargest(job.top_k, scores)


def run_job(job: Job) -> tuple[Index, bytes, list[list[tuple[float, int]]], list[list[str]]]:
    index = build_index(job)
    vocabulary = sorted(index)
    packed = zlib.compress("\n".join(vocabulary).encode(), job.compression_level)
    hits = [rank_documents(query, index, job) for query in job.queries]
    completions = [[w for w in vocabulary if w.startswith(prefix)] for prefix in job.prefixes]
    return index, packed, hits, completions


def draw_job(lines: list[str], seed: int) -> Job:
    rng = random.Random(seed)

    def draw_log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    length = draw_log_uniform(5, 40)
    starts = [rng.randrange(len(lines) - length) for _ in range(draw_log_uniform(60, 600))]
    documents = ["\n".join(lines[start : start + length]) for start in starts]
    words = WORD.findall(" ".join(documents))
    words_per_query = rng.randint(1, 6)
    return Job(
        documents=documents,
        queries=[rng.choices(words, k=words_per_query) for _ in range(draw_log_uniform(10, 250))],
        prefixes=[word[:3] for word in rng.choices(words, k=draw_log_uniform(5, 120))],
        stem=rng.random() < 0.5,
        lowercase=rng.random() < 0.5,
        top_k=rng.randint(3, 10),
        compression_level=rng.randint(1, 9),
    )


def describe_job(job: Job) -> dict[str, float]:
    """Input properties, options and execution counters, gathered in an untimed run."""
    index, packed, hits, completions = run_job(job)
    text = "\n".join(job.documents)
    lengths = [len(tokenize(document, job)) for document in job.documents]
    postings = [len(entries) for entries in index.values()]
    letters = Counter(text)
    return {
        "documents": len(job.documents),
        "lines": text.count("\n") + 1,
        "blank_lines": sum(not line.strip() for line in text.split("\n")),
        "characters": len(text),
        "digits": sum(letters[digit] for digit in "0123456789"),
        "capitals": sum(count for letter, count in letters.items() if letter.isupper()),
        "spaces": letters[" "],
        "comment_marks": letters["#"],
        "distinct_characters": len(letters),
        "longest_line": max(map(len, text.split("\n"))),
        "queries": len(job.queries),
        "words_per_query": len(job.queries[0]),
        "mean_query_word": round(statistics.fmean(len(w) for q in job.queries for w in q), 3),
        "prefixes": len(job.prefixes),
        "stem": int(job.stem),
        "lowercase": int(job.lowercase),
        "top_k": job.top_k,
        "compression_level": job.compression_level,
        "tokens": sum(lengths),
        "longest_document": max(lengths),
        "shortest_document": min(lengths),
        "document_length_sd": round(statistics.pstdev(lengths), 3),
        "vocabulary": len(index),
        "single_use_words": postings.count(1),
        "longest_word": max(map(len, index)),
        "mean_word": round(statistics.fmean(map(len, index)), 3),
        "postings": sum(postings),
        "longest_posting": max(postings),
        "packed_bytes": len(packed),
        "hits": sum(score > 0 for entries in hits for score, _ in entries),
        "best_score": round(max(entries[0][0] for entries in hits), 3),
        "completions": sum(map(len, completions)),
        "failed_completions": sum(not entries for entries in completions),
    }


def measure_cpu_seconds(job: Job) -> float:
    gc.disable()
    start = time.process_time()
    run_job(job)
    seconds = time.process_time() - start
    gc.enable()
    return seconds


def main(destination: str) -> None:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    lines = [line for path in sources for line in path.read_text("utf-8").split("\n")]
    jobs = [draw_job(lines, seed) for seed in range(INPUT_COUNT)]
    times: list[list[float]] = [[] for _ in jobs]
    for seed in range(PASS_COUNT):
        for index in random.Random(seed).sample(range(INPUT_COUNT), INPUT_COUNT):
            times[index].append(measure_cpu_seconds(jobs[index]))
    rows = [
        describe_job(job) | {"seconds": round(min(passes), 6)}
        for job, passes in zip(jobs, times, strict=True)
    ]
    with open(destination, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    spread = statistics.median(sorted(passes)[1] / min(passes) - 1 for passes in times)
    print(f"The second fastest pass was a median of {spread:.1%} slower than the fastest.")


if __name__ == "__main__":
    main(sys.argv[1])
