// Copies a string for C fifty times a second, and never frees the copy.
package main

// #include <string.h>
import "C"

import (
	"strings"
	"time"
)

func main() {
	text := strings.Repeat("x", 100_000)
	for step := 0; step < 750; step++ {
		C.strlen(C.CString(text))
		time.Sleep(20 * time.Millisecond)
	}
}
