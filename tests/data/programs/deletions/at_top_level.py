import sys

text = b"ab," * (30 << 20)
commas = text.count(b",")
table = bytearray(b"x") * (100 << 20)
sys.stdin.read()
print(commas, len(table))
