%% This module answers the sidecar's polls, which src/shim/poll.rs sends. A poll brings the numbers of pending
%% messages. Its answer goes to the sidecar's own queue, and is an encoded field table:
%%
%%   clocks   The time on each node
%%   queues   The shim's queues in the vhosts where the sidecar's user may read them
%%   closed   The other vhosts in which messages wait and nobody reads them
%%
%% The gateway asks for `types` instead, which has the type of each exchange that it names. A poll of the kind
%% `full` names the exchanges whose quota is full, and has no answer.
%%
%% The functions run in the polling channel's process, so a slow one holds up nobody else.
-module(xdelay_shim_poll).
-export([answer/4, count/1, set_counts/2, is_full/1, set_full/2, on_new_queue/0]).

-spec answer(rabbit_amqqueue:name(), binary(), rabbit_framing:amqp_table(), rabbit_types:user()) -> term().
answer({resource, VHost, _, _} = ReplyQueue, <<"types">>, Names, User) ->
    true = xdelay_shim_channel:may(User, read, ReplyQueue),
    Types = [{longstr, type({resource, VHost, exchange, Name}, User)} || {Name, _, _} <- Names],
    reply(ReplyQueue, [{<<"types">>, array, Types}]);
answer(ReplyQueue, <<"full">>, Flags, User) ->
    {Open, _} = listing(ReplyQueue, User),
    [erpc:multicast(xdelay_shim:nodes(), xdelay_shim_poll, set_full, [Of, Table]) || {Of, table, Table} <- Flags,
                                                                                     lists:member(Of, Open)];
answer(ReplyQueue, Kind, Counts, User) ->
    {Open, Listing} = listing(ReplyQueue, User),
    Nodes = xdelay_shim:nodes(),
    [erpc:multicast(Nodes, xdelay_shim_poll, set_counts, [Of, Table]) || {Of, table, Table} <- Counts,
                                                                         lists:member(Of, Open)],
    Clocks = [{table, Clock} || {ok, Clock} <- erpc:multicall(Nodes, xdelay_shim_notes, clock, [], 200)],
    Audit = [Field || Kind =:= <<"audit">>, Field <- audit(Open, User)],
    reply(ReplyQueue, [{<<"clocks">>, array, Clocks} | Listing ++ Audit]).

reply({resource, VHost, _, Name}, Table) ->
    Body = rabbit_binary_generator:generate_table(Table),
    Default = {resource, VHost, exchange, <<>>},
    {ok, Message} = mc_amqpl:message(Default, Name, rabbit_basic:build_content(rabbit_basic:properties([]), Body)),
    rabbit_queue_type:publish_at_most_once(Default, Message).

type(X, User) ->
    case xdelay_shim_exchange:is_delayed(X) andalso xdelay_shim:has_type() of
        true -> case xdelay_shim_channel:may(User, write, X) of true -> <<"shim">>; false -> <<"unwritable">> end;
        false -> case rabbit_exchange:exists(X) of true -> <<"other">>; false -> <<"missing">> end
    end.

%% An audit is for `xdelay doctor`, and checks a permission for each delayed exchange.
audit(Open, User) ->
    All = rabbit_exchange:list_names(),
    Unwritable = [X || {resource, VHost, _, _} = X <- All, lists:member(VHost, Open),
                       xdelay_shim_exchange:is_delayed(X), not xdelay_shim_channel:may(User, write, X)],
    Ordinary = [X || X <- All, xdelay_shim_exchange:lacks_type(X), xdelay_shim_channel:may(User, write, X)],
    Some = fun(Exchanges) -> [{table, [{<<"vhost">>, longstr, VHost}, {<<"exchange">>, longstr, Name}]}
                              || {resource, VHost, _, Name} <- lists:sublist(Exchanges, 20)] end,
    Servers = erpc:multicall(rabbit_nodes:list_running(), erlang, whereis, [xdelay_shim_queues], 5000),
    [{<<"unwritable">>, array, Some(Unwritable)}, {<<"ordinary">>, array, Some(Ordinary)},
     {<<"nodes-without-shim">>, long, length([Server || {ok, undefined} = Server <- Servers])}].

%% A listing reads the names of all the broker's queues, so it is kept for five seconds. A new queue takes a moment
%% to reach every node's copy of the metadata.
listing(ReplyQueue, User) ->
    Now = erlang:monotonic_time(millisecond),
    HasNewQueue = [At || {_, At} <- ets:lookup(xdelay_shim, new_queue), Now < At + 2000] =/= [],
    case get({xdelay_shim_poll, ReplyQueue}) of
        {Until, Listing} when Now < Until, not HasNewQueue ->
            Listing;
        _ ->
            true = xdelay_shim_channel:may(User, read, ReplyQueue),
            Listing = list(User),
            put({xdelay_shim_poll, ReplyQueue}, {erlang:monotonic_time(millisecond) + 5000, Listing}),
            Listing
    end.

list(User) ->
    All = xdelay_shim_queues:list(),
    {Readable, Others} = lists:partition(fun({Queue, _}) -> xdelay_shim_channel:may(User, read, Queue) end, All),
    Open = lists:usort([VHost || {{resource, VHost, _, _}, _} <- Readable]),
    [catch xdelay_shim_queues:exempt_from_policies(VHost) || VHost <- Open],
    Queues = [{table, [{<<"vhost">>, longstr, VHost}, {<<"queue">>, longstr, Name}
                       | xdelay_shim_queues:describe(Target)]}
              || {{resource, VHost, _, Name} = Queue, Target} <- Readable, is_needed(Queue, Target)],
    Closed = [{longstr, VHost} || {{resource, VHost, _, _} = Queue, _} <- Others,
                                  {ok, Waiting, 0} <- [xdelay_shim_queues:stat(Queue)], Waiting > 0],
    {Open, [{<<"queues">>, array, Queues}, {<<"closed">>, array, lists:usort(Closed)}]}.

%% The empty queue of a deleted exchange is left out of the listing, so that the sidecar stops reading it. It is
%% swept once it has no consumer. One that does not answer is left out too, because the sweep may be deleting it.
is_needed({resource, VHost, _, _} = Queue, Target) ->
    IsInUse = xdelay_shim_queues:is_in_use(VHost, Target),
    case IsInUse orelse xdelay_shim_queues:stat(Queue) of
        {ok, 0, 0} -> not is_pid(spawn(fun() -> catch xdelay_shim_queues:sweep(Queue, Target) end));
        {ok, Waiting, _} -> Waiting > 0;
        _ -> IsInUse
    end.

-spec on_new_queue() -> true.
on_new_queue() ->
    ets:insert(xdelay_shim, {new_queue, erlang:monotonic_time(millisecond)}).

%% The sidecar sends every count above zero each second, perhaps in several polls. So a count that has not come
%% for a while is zero. While the sidecar is down, the last counts stay.
-spec set_counts(binary(), rabbit_framing:amqp_table()) -> term().
set_counts(VHost, Counts) ->
    Now = erlang:monotonic_time(millisecond),
    ets:insert(xdelay_shim, [{{count, VHost, Exchange}, Count, Now} || {Exchange, _, Count} <- Counts,
                                                                       is_integer(Count), Count >= 0]),
    ets:select_delete(xdelay_shim, [{{{count, VHost, '_'}, '_', '$1'}, [{'<', '$1', Now - 1900}], [true]}]).

-spec count(rabbit_exchange:name()) -> non_neg_integer().
count({resource, VHost, _, Exchange}) ->
    lists:sum([Count || {_, Count, _} <- ets:lookup(xdelay_shim, {count, VHost, Exchange})]).

%% A quota counts as full for two seconds after the sidecar has said so. So an outage refuses no publisher.
-spec set_full(binary(), rabbit_framing:amqp_table()) -> term().
set_full(VHost, Flags) ->
    Until = erlang:monotonic_time(millisecond) + 2000,
    [ets:delete(xdelay_shim, {full, VHost, Exchange}) || {Exchange, _, 0} <- Flags],
    ets:insert(xdelay_shim, [{{full, VHost, Exchange}, Until} || {Exchange, _, 1} <- Flags]).

-spec is_full(rabbit_exchange:name()) -> boolean().
is_full({resource, VHost, _, Exchange}) ->
    Now = erlang:monotonic_time(millisecond),
    [Until || {_, Until} <- ets:lookup(xdelay_shim, {full, VHost, Exchange}), Now < Until] =/= [].
