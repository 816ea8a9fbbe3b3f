// Holds 50 MB for two seconds.
package main

import (
	"bytes"
	"runtime"
	"time"
)

func main() {
	kept := bytes.Repeat([]byte{1}, 50_000_000)
	time.Sleep(2 * time.Second)
	runtime.KeepAlive(kept)
}
