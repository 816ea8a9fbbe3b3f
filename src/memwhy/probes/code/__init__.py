"""Facts about the job's code: who wrote a file, and its symbols, source lines and package. This
package may import the other probes."""
