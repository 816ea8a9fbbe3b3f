// Runs its arguments as a child. With cgo it is linked dynamically, and so has the tracer in it.
package main

import "C"

import (
	"os"
	"os/exec"
)

func main() {
	child := exec.Command(os.Args[1], os.Args[2:]...)
	child.Stdin = os.Stdin
	if child.Run() != nil {
		os.Exit(1)
	}
}
