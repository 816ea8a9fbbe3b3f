// Usage: keeper clean|keep SECONDS. It holds 20 MB, and makes garbage.
package main

import (
	"bytes"
	"os"
	"strconv"
	"time"
)

var index, latest []byte
var kept [][]byte

func main() {
	seconds, _ := strconv.Atoi(os.Args[2])
	index = bytes.Repeat([]byte{1}, 20_000_000)
	for step := 0; step < seconds*50; step++ {
		latest = bytes.Repeat([]byte{2}, 500_000)
		if os.Args[1] == "keep" {
			kept = append(kept, bytes.Repeat([]byte{3}, 100_000))
		}
		time.Sleep(20 * time.Millisecond)
	}
}
