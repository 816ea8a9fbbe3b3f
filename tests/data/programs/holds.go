// Holds 50 MB until its input ends.
package main

import (
	"bytes"
	"os"
	"runtime"
)

func main() {
	kept := bytes.Repeat([]byte{1}, 50_000_000)
	os.Stdin.Read(make([]byte, 1))
	runtime.KeepAlive(kept)
}
