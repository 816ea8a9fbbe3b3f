import sys


def main():
    with open(__file__) as source:
        name = source.readline()
    lines = [name * 60 + str(number) for number in range(150_000)]
    longest = max(map(len, lines))
    padded = [name * 80 + str(number) for number in range(150_000)]
    sys.stdin.read()
    print(longest, len(padded))


main()
