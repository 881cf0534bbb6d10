// The API benchmark's peer. Reads a job's name and size from each line, and prints how many a second it did.
package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"time"

	"go.fd.io/govpp"
	"go.fd.io/govpp/api"
	"go.fd.io/govpp/binapi/fib_types"
	"go.fd.io/govpp/binapi/ip"
	"go.fd.io/govpp/binapi/ip_types"
	"go.fd.io/govpp/binapi/memclnt"
	"go.fd.io/govpp/core"
)

// As many requests as our client has on the wire at once.
const window = 512

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func route(n int) *ip.IPRouteAddDel {
	address := ip_types.Address{Un: ip_types.AddressUnionIP4(ip_types.IP4Address{10, byte(n >> 16), byte(n >> 8), byte(n)})}
	paths := []fib_types.FibPath{{Type: fib_types.FIB_API_PATH_TYPE_DROP}}
	return &ip.IPRouteAddDel{IsAdd: true, Route: ip.IPRoute{Prefix: ip_types.Prefix{Address: address, Len: 32}, Paths: paths}}
}

func add(stream api.Stream, count int) int {
	for sent, done := 0, 0; done < count; done++ {
		for ; sent < count && sent-done < window; sent++ {
			must(0, stream.SendMsg(route(sent)))
		}
		must(0, api.RetvalToVPPApiError(must(stream.RecvMsg()).(*ip.IPRouteAddDelReply).Retval))
	}
	return count
}

func ping(stream api.Stream, count int) int {
	for range count {
		must(0, stream.SendMsg(&memclnt.ControlPing{}))
		must(stream.RecvMsg())
	}
	return count
}

func dump(stream api.Stream, _ int) int {
	must(0, stream.SendMsg(&ip.IPRouteDump{}))
	must(0, stream.SendMsg(&memclnt.ControlPing{}))
	for rows := 0; ; rows++ {
		if _, last := must(stream.RecvMsg()).(*memclnt.ControlPingReply); last {
			return rows
		}
	}
}

func main() {
	connection := must(govpp.Connect(os.Args[1]))
	// With its default of 100, govpp drops replies.
	stream := must(connection.NewStream(context.Background(), core.WithRequestSize(window), core.WithReplySize(200_000)))
	jobs := map[string]func(api.Stream, int) int{"add": add, "ping": ping, "dump": dump}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var name string
		var count int
		must(fmt.Sscan(lines.Text(), &name, &count))
		start := time.Now()
		done := jobs[name](stream, count)
		fmt.Println(float64(done) / time.Since(start).Seconds())
	}
}
