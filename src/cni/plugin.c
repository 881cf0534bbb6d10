/* The CNI plugin. Hosts have no Node, so this only carries a request to the agent and its answer back. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "ipam.h"

#define MAX_CONFIG (1024 * 1024)
#define TIMEOUT_SECONDS 120
#define FAREWELL_SECONDS 10
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

enum { BAD_ENVIRONMENT = 4, IO_FAILURE = 5, UNDECODABLE = 6, BAD_CONFIG = 7, TRY_LATER = 11, UNAVAILABLE = 50 };

extern char **environ;
static char config[MAX_CONFIG + 2];
static char version[16] = "1.1.0";

static size_t config_size;
/* This is set while an IPAM plugin may have given an address to an ADD that has yet to succeed. */
static const char *lender;

static void give_address_back(void)
{
	if (lender)
		run_ipam(lender, "DEL", config, config_size);
}

static _Noreturn void fail(int code, const char *message, const char *details)
{
	give_address_back();
	printf("{\"cniVersion\":\"%s\",\"code\":%d,\"msg\":\"%s\",\"details\":\"%s\"}\n", version, code, message,
	       details);
	exit(1);
}

/* `at` is on an opening quote. Returns the closing one, or the end of the text. */
static const char *string_end(const char *at)
{
	for (at++; *at && *at != '"'; at++)
		if (*at == '\\' && at[1])
			at++;
	return at;
}

/* Returns the value of one of an object's own keys, or NULL. */
static const char *member(const char *object, const char *key)
{
	int depth = 0;

	for (const char *at = object; at && *at; at++) {
		depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
		if (*at == '}' && !depth)
			break;
		if (*at != '"')
			continue;
		const char *name = at + 1;
		at = string_end(at);
		if (!*at)
			break;
		const char *colon = at + 1 + strspn(at + 1, " \t\r\n");
		if (depth == 1 && *colon == ':' && (size_t)(at - name) == strlen(key) && !strncmp(name, key, at - name))
			return colon + 1 + strspn(colon + 1, " \t\r\n");
	}
	return NULL;
}

/* Copies a string if it fits and has only characters of `allowed`, and returns 1. The agent parses the rest. */
static int copy_string(const char *value, const char *allowed, char *out, size_t size)
{
	size_t length = 0;

	if (!value)
		return 0;
	if (*value++ != '"')
		return -1;
	for (; *value != '"'; value++) {
		value += value[0] == '\\' && value[1] == '/';
		if (!*value || !strchr(allowed, *value) || length + 1 >= size)
			return -1;
		out[length++] = *value;
	}
	out[length] = '\0';
	return 1;
}

static int send_all(int fd, const char *data, size_t size)
{
	for (ssize_t sent; size > 0; data += sent, size -= sent)
		if ((sent = send(fd, data, size, MSG_NOSIGNAL)) < 0)
			return -1;
	return 0;
}

static int send_request(int fd, size_t size)
{
	for (char **entry = environ; *entry; entry++)
		if (!strncmp(*entry, "CNI_", 4) && send_all(fd, *entry, strlen(*entry) + 1))
			return -1;
	return send_all(fd, "", 1) || send_all(fd, config, size) || shutdown(fd, SHUT_WR);
}

/* Gives the path of this program, and of the folder beside it that lists the pods which an uninstall has left. */
static int find_farewell(char *program, char *list)
{
	if (readlink("/proc/self/exe", program, PATH_MAX - 1) <= 0)
		return 0;
	snprintf(list, PATH_MAX + 32, "%.*s/.tapwright-pods", (int)(strrchr(program, '/') - program), program);
	return !access(list, F_OK);
}

/* The config of a further network is not ours, and so cannot say that no agent will come. */
static int is_last_word_on_network(const struct sockaddr_un *agent, const char *command)
{
	char program[PATH_MAX] = "", list[PATH_MAX + 32], type[128], path[PATH_MAX];

	if (strcmp(command, "DEL") != 0 || !member(config, "network") || !access(agent->sun_path, F_OK) ||
	    !find_farewell(program, list))
		return 0;
	if (copy_string(member(member(config, "ipam"), "type"), NAME_CHARACTERS, type, sizeof type) > 0 &&
	    strcmp(type, "tapwright") != 0 && find_ipam(type, path))
		run_ipam(path, command, config, config_size);
	return 1;
}

static int is_empty(const char *folder)
{
	DIR *entries = opendir(folder);
	int count = 0;

	while (entries && readdir(entries))
		count++;
	/* These are "." and "..". */
	return count == 2;
}

/*
 * A pod that has outlived a reboot has had several sandboxes. Only its last is on the list, and the runtime cannot
 * delete the pod unless it can call DEL for the others too. So a process stays behind, and lets those calls come first.
 */
static void remove_all_soon(const char *network)
{
	char program[PATH_MAX] = "", list[PATH_MAX + 32];

	if (fork())
		return;
	/* The runtime waits until the output is closed. */
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		close(fd);
	setsid();
	sleep(FAREWELL_SECONDS);
	/* If an install has replaced this program meanwhile, its path now ends in "(deleted)". */
	if (find_farewell(program, list) && !rmdir(list)) {
		unlink(network);
		unlink(program);
	}
	_exit(0);
}

/* After an uninstall, a folder beside this program lists the pods that remain. All goes with the last of them. */
static int answer_uninstalled(const char *command, const char *network)
{
	const char *id = getenv("CNI_CONTAINERID");
	char program[PATH_MAX] = "", list[PATH_MAX + 32];

	if (!strcmp(command, "GC"))
		return 0;
	if (strcmp(command, "DEL") != 0)
		fail(strcmp(command, "STATUS") ? BAD_CONFIG : UNAVAILABLE,
		     "tapwright has been uninstalled from this node", "install another network plugin");
	if (!id || strchr(id, '/') || !find_farewell(program, list))
		return 0;
	unlinkat(open(list, O_RDONLY | O_DIRECTORY), id, 0);
	if (is_empty(list))
		remove_all_soon(network);
	return 0;
}

/* Returns the socket on which the agent's output follows. */
static int ask_agent(const struct sockaddr_un *agent, const char *command, char *status)
{
	struct timeval timeout = { .tv_sec = TIMEOUT_SECONDS };
	int absent = strcmp(command, "STATUS") ? TRY_LATER : UNAVAILABLE;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) ||
	    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout))
		fail(IO_FAILURE, "cannot open a socket", strerror(errno));
	if (connect(fd, (const struct sockaddr *)agent, sizeof *agent))
		fail(absent, "the tapwright agent is not running", agent->sun_path);
	if (send_request(fd, config_size) || read(fd, status, 1) != 1)
		fail(absent, "the tapwright agent did not answer", agent->sun_path);
	return fd;
}

/* Runs the IPAM plugin that the agent names, and ends the program if that fails. */
static void delegate(int fd, const char *command)
{
	static char path[PATH_MAX];
	char type[128] = "", message[256];

	if (recv(fd, type, sizeof type - 1, MSG_WAITALL) <= 0)
		fail(TRY_LATER, "the tapwright agent did not answer", "");
	if (!find_ipam(type, path)) {
		/* One that is missing has given no address. */
		if (!strcmp(command, "DEL"))
			return;
		snprintf(message, sizeof message, "the IPAM plugin %s is in no folder of CNI_PATH", type);
		fail(strcmp(command, "STATUS") ? BAD_CONFIG : UNAVAILABLE, message, "install it on this node");
	}
	if (!strcmp(command, "ADD"))
		lender = path;
	if (!run_ipam(path, command, config, config_size))
		return;
	snprintf(message, sizeof message, "the IPAM plugin %s has failed", type);
	if (ipam_output[strspn(ipam_output, " \t\r\n")] != '{')
		fail(IO_FAILURE, message, "");
	fputs(ipam_output, stdout);
	fflush(stdout);
	give_address_back();
	exit(1);
}

/* The agent checks an ADD before any address is taken. It is then asked again, with the IPAM plugin's result. */
static int serve(const struct sockaddr_un *agent, const char *command)
{
	char status, output[4096];
	int fd = ask_agent(agent, command, &status);

	if (status == '2') {
		delegate(fd, command);
		if (!lender)
			return 0;
		setenv("CNI_IPAM_RESULT", ipam_output, 1);
		fd = ask_agent(agent, command, &status);
	}
	if (status != '0')
		give_address_back();
	for (ssize_t got; (got = read(fd, output, sizeof output)) > 0;)
		fwrite(output, 1, got, stdout);
	return status != '0';
}

int main(void)
{
	static const char path_characters[] = NAME_CHARACTERS "/@+=,:";
	struct sockaddr_un agent = { .sun_family = AF_UNIX, .sun_path = "/run/tapwright/cni.sock" };
	const char *command = getenv("CNI_COMMAND");
	char asked[sizeof version], network[PATH_MAX];

	if (!command || !*command)
		fail(BAD_ENVIRONMENT, "CNI_COMMAND is not set",
		     "this is a CNI plugin, for a container runtime to call");
	size_t size = fread(config, 1, MAX_CONFIG + 1, stdin);
	if (size > MAX_CONFIG)
		fail(BAD_CONFIG, "the network config is larger than 1 MiB", "");
	if (copy_string(member(config, "cniVersion"), "0123456789.", asked, sizeof asked) > 0)
		strcpy(version, asked);
	if (!strcmp(command, "VERSION")) {
		printf("{\"cniVersion\":\"%s\",\"supportedVersions\":[\"0.3.1\",\"0.4.0\",\"1.0.0\",\"1.1.0\"]}\n",
		       version);
		return 0;
	}
	if (config[strspn(config, " \t\r\n")] != '{')
		fail(UNDECODABLE, "the network config is not a JSON object", "");
	if (copy_string(member(config, "uninstalled"), path_characters, network, sizeof network) > 0)
		return answer_uninstalled(command, network);
	if (copy_string(member(config, "socket"), path_characters, agent.sun_path, sizeof agent.sun_path) < 0)
		fail(BAD_CONFIG, "socket is not a plain path", "");

	config_size = size;
	return is_last_word_on_network(&agent, command) ? 0 : serve(&agent, command);
}
