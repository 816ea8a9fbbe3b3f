// Usage: waiters goroutines|profiled|unprofiled|pool SECONDS.
// It links net/http, so a default build uses cgo.
package main

import (
	"bytes"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"sync"
	"time"
)

var kept = map[int][]byte{}
var latest []byte
var client = http.DefaultClient

func lookUp(results chan<- int) {
	results <- 1
}

func await(group *sync.WaitGroup) {
	group.Wait()
}

func main() {
	if os.Args[1] == "profiled" {
		runtime.MemProfileRate = 512 * 1024
	}
	if len(os.Args) > 3 {
		client.Get(os.Args[3])
	}
	var never sync.WaitGroup
	never.Add(1)
	for n := 0; n < 300; n++ {
		go await(&never)
	}
	seconds, _ := strconv.Atoi(os.Args[2])
	for step := 0; step < seconds*50; step++ {
		latest = bytes.Repeat([]byte{1}, 500_000)
		switch os.Args[1] {
		case "goroutines":
			go lookUp(make(chan int))
		case "pool":
			go time.Sleep(time.Second)
		default:
			kept[step] = bytes.Repeat([]byte{2}, 100_000)
		}
		time.Sleep(20 * time.Millisecond)
	}
}
